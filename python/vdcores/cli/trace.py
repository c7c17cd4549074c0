"""Record when each micro-op of a step waited and ran."""
