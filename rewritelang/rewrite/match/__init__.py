"""Finding where rules apply: a decision tree picks the candidates, and a matcher binds them."""
