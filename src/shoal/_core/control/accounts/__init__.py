"""Accounts: their weights and quotas, their past use, and the record of usage."""
