"""One folder an operator: `function` (checks, registration), `reference`, `cpu` and `gpu`."""
