"""The route that editors' plug-ins for llama.cpp's server call."""
