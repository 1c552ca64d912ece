"""Change data capture: turning a batch of events into the rows that they leave."""
