"""Stands for a worker's code: a test changes it to deploy a fix."""

TABLE = {}
