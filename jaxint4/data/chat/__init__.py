"""Conversations: their messages, and how a chat template lays them out."""
