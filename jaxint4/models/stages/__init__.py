"""The mixers and feed-forward stages that families are built from."""
