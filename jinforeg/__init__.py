"""Learning when labels are few or ambiguous."""

from jinforeg import plot
from jinforeg.candidates.annotators import Annotators, fit_annotators
from jinforeg.candidates.em import fit_em
from jinforeg.candidates.em_loss import em_loss
from jinforeg.candidates.em_penalties import view_information
from jinforeg.candidates.em_result import Checkpoint, EMFit
from jinforeg.candidates.linear import LinearModel
from jinforeg.candidates.maxent import MaxEntFit, fit_maxent
from jinforeg.candidates.votes import Votes
from jinforeg.checks import UnreachedWarning
from jinforeg.convex.continuum import ContinuumSolution, solve_continuum
from jinforeg.convex.core import Solution
from jinforeg.convex.custom import CustomSolution, minimize_on_simplices
from jinforeg.convex.solve import solve
from jinforeg.convex.stepping import Stepper, StepState, stepper
from jinforeg.covers.atoms import merge_atoms
from jinforeg.covers.cover import Cover
from jinforeg.covers.density import DensityCover, density_cover
from jinforeg.covers.knn import knn_cover
from jinforeg.covers.matrices import graph_cover, region_cover
from jinforeg.covers.radius import connecting_radius, radius_cover, spaced_centres
from jinforeg.estimators.annotations import evidence_from_hierarchy, evidence_from_votes
from jinforeg.estimators.candidate_scores import candidate_likelihood_score, covering_rate
from jinforeg.estimators.inforeg import InfoRegClassifier
from jinforeg.estimators.partial_label import PartialLabelClassifier
from jinforeg.estimators.splitting import LabelledKFold, hidden_label_score
from jinforeg.estimators.votes import read_votes
from jinforeg.evidence import as_evidence
from jinforeg.few_labels.classify import Classification, classify
from jinforeg.few_labels.propagation import Propagation, propagate
from jinforeg.few_labels.sharpening import sharpen
from jinforeg.mixture.diagnostics import AccuracyEstimate, SuspectLabels
from jinforeg.objectives.fisher import fisher_information
from jinforeg.objectives.free_energy import candidate_log_likelihood, e_step, free_energy
from jinforeg.objectives.information import average_information, max_information, region_information
from jinforeg.sweeps.selection import Selection, cross_validate_sweep
from jinforeg.sweeps.sweep import Sweep, sweep

__version__ = "0.1.0"

__all__ = [
    "AccuracyEstimate",
    "Annotators",
    "Checkpoint",
    "Classification",
    "ContinuumSolution",
    "Cover",
    "CustomSolution",
    "DensityCover",
    "EMFit",
    "InfoRegClassifier",
    "LabelledKFold",
    "LinearModel",
    "MaxEntFit",
    "PartialLabelClassifier",
    "Propagation",
    "Selection",
    "Solution",
    "StepState",
    "Stepper",
    "SuspectLabels",
    "Sweep",
    "UnreachedWarning",
    "Votes",
    "as_evidence",
    "average_information",
    "candidate_likelihood_score",
    "candidate_log_likelihood",
    "classify",
    "connecting_radius",
    "covering_rate",
    "cross_validate_sweep",
    "density_cover",
    "e_step",
    "em_loss",
    "evidence_from_hierarchy",
    "evidence_from_votes",
    "fisher_information",
    "fit_annotators",
    "fit_em",
    "fit_maxent",
    "free_energy",
    "graph_cover",
    "hidden_label_score",
    "knn_cover",
    "max_information",
    "merge_atoms",
    "minimize_on_simplices",
    "plot",
    "propagate",
    "radius_cover",
    "read_votes",
    "region_cover",
    "region_information",
    "sharpen",
    "solve",
    "solve_continuum",
    "spaced_centres",
    "stepper",
    "sweep",
    "view_information",
]
