"""Host behavior: the rows of a time window, their aggregates by entity, the site's baseline, and simulators."""
