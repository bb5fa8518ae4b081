"""What every operator shares: backend choice, checks, registration and kernel tooling."""
