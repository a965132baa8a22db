"""Scoring concepts by name: prompts, their rivals, and the correction that labels learn."""
