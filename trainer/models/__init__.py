"""Networks, their optimizer, and passes over data that change no weight."""
