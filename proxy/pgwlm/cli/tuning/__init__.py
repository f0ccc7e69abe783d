"""What the commands that read the history share: `report`, `why`, `simulate` and `suggest`."""
