"""Gathering trees and timelines from workflows and histories. This runs in a client."""
