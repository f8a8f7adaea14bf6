"""NXP's Neutron NPU."""
