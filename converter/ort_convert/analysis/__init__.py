"""Questions about models of either format: summary, soundness, differences, needs."""
