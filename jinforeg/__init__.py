"""Learning when labels are few or ambiguous."""

from jinforeg import plot
from jinforeg.checks import UnreachedWarning
from jinforeg.covers.atoms import merge_atoms
from jinforeg.covers.cover import Cover
from jinforeg.covers.density import DensityCover, density_cover
from jinforeg.covers.knn import knn_cover
from jinforeg.covers.matrices import graph_cover, region_cover
from jinforeg.covers.radius import connecting_radius, radius_cover, spaced_centres
from jinforeg.evidence import as_evidence
from jinforeg.objectives.fisher import fisher_information
from jinforeg.objectives.information import (
    average_information,
    max_information,
    region_information,
)
from jinforeg.solvers.solve import Solution, solve
from jinforeg.solvers.continuum import ContinuumSolution, solve_continuum
from jinforeg.solvers.custom import CustomSolution, minimize_on_simplices
from jinforeg.tuning.selection import Selection, cross_validate_sweep
from jinforeg.tuning.sweep import Sweep, sweep
from jinforeg.objectives.free_energy import candidate_log_likelihood, free_energy
