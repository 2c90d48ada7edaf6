"""How each vision-language family turns a picture into tokens."""
