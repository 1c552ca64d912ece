"""From raw rows to typed ones, without ever rounding, cutting or guessing."""
