"""What every command returns, and every renderer draws."""
