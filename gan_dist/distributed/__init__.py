"""What makes several processes one job: collectives, ways to synchronise, agreement and supervision."""
