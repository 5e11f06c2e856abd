"""Launches and watches the ranks, holds their state and sends every step. It never imports torch."""
