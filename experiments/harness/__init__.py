"""What every experiment shares: starting ranks, checking results, timing them and naming the hardware."""
