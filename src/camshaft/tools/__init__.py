"""What users do with engines and models besides building and running them."""
