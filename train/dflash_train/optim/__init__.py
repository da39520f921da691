"""The optimisers: Muon and AdamW."""
