"""From a batch's ids to its rows or bags, and from their gradient to the tables'."""
