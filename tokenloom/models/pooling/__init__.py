"""Models that answer with a vector or a score: embedding models and cross-encoders."""
