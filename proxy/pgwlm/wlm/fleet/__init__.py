"""Sharing the slots of each queue among several proxies."""
