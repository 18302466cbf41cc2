# docker compose -f compose.yaml -f compose.models.yaml up --build
# One server, on port 8000, offers all the models of models.toml.
services:
  tokenloom:
    environment:
      - TOKENLOOM_MODELS_FILE=/etc/tokenloom/models.toml
    volumes:
      - ./models.toml:/etc/tokenloom/models.toml:ro
