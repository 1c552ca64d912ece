"""The one write path: capture, stage, conform, screen, plan a change set, then apply and record it together."""
