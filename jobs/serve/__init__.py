"""`sagepipe serve`: an HTTP application around `pipeline.serving`, on uvicorn or on Ray Serve."""
