"""The engines that Foredraft is measured against: installing each, and running it."""
