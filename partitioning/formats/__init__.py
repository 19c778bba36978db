"""What sagepipe stores, and how to read it. No other package knows of older format versions."""
