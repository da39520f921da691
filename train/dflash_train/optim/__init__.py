"""The optimisers, Muon and AdamW, and the learning rate schedules."""
