"""An answer: the constraint that it is written under, and the events that it is read as."""
