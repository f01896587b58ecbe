"""The cost model behind `thinreduce predict`. Everything that comes out of it is modelled, not measured."""
