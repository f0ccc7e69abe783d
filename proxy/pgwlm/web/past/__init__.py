"""Looking back: what `pgwlm report`, `pgwlm why` and the console's history view show."""
