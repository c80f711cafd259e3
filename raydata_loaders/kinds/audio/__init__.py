"""Speech and other sound, as clips or as ready mels."""
