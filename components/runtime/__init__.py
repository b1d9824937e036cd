"""Devices, processes, Ray and distributed communication."""
