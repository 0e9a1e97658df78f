"""The numbers found by tuning that shape the classifiers' answers, each with its reason.

They were designed on the open sets of `docs/figures.md`. Each member's own settings are in the
tables of `mixture/scene.py` and `mixture/supervised.py`. Tolerances, size limits and guards against
rounding stay beside their code.
"""

from typing import NamedTuple


class Settings(NamedTuple):
    """The tuned constants. `TUNED` is the one instance."""

    # Columns.
    # A spread leaves out this part of the rows at each end. Unlike a standard deviation it does
    # not shrink for a rarely set feature, so pixels and indicators keep their common scale.
    trimmed: float = 0.01
    # This many features within this factor of the widest are taken to share a unit.
    shared_count: int = 5
    shared_factor: float = 4.0
    # Fewer features than that, which tower over all others by this factor, are in another unit.
    # So is any number that towers by its square.
    giant_factor: float = 30.0
    # Principal components are nearly uncorrelated on any part of the rows that they came from.
    principal_correlation: float = 0.1
    # Their deviations also fall, up to this much noise.
    order_noise: float = 1.3
    # In mixed units, no value counts as more than this many deviations from the mean.
    largest_score: float = 4.0
    # What lies this many times further out than the data reaches is an outlier, or a far query.
    far: float = 10.0

    # The cover.
    # A region holds at most this part of the distinct rows, so that it stays local.
    largest_region: float = 0.25
    # A link as long as both ends' regions are wide keeps exp(-5) of the weight. Steeper links
    # follow thin manifolds better, but cut small groups loose; 4 to 6 score alike.
    link_decay: float = 5.0
    # No link counts as longer than this, so that an outlier stays connected in float32.
    longest_link: float = 2.0
    # A neighbour that does not list the point back is far more often of another class.
    one_way_weight: float = 0.25
    # Scores beyond this are spikes at weakly linked labels, which say little about the rest.
    largest_potential: float = 3.0
    # Steps that smooth what is left of those spikes, before the leak is measured.
    leak_steps: int = 3
    # Stop when doubling the steps, at the present rate, would change the solution by this part of
    # itself. A residual norm would stop while evidence is still travelling down a long chain.
    settled_change: float = 0.1
    # Evidence is still crossing while doubling the steps would reach this much more mass.
    crossing_growth: float = 0.1
    # Where evidence crosses the cover in T hops, 48 max(1, T / 12)^3 steps of the linear solve
    # are enough. Later steps fit stray clumps and leave accuracy as it is.
    few_hops: int = 12
    # Walk steps that probe the cover for a class's share. The labels of a class share them: a lone
    # label must probe a wide patch, to say more about its class than about its own spot.
    walk_steps: int = 50
    # Labels per class at which the two readings of the shares count alike. The walk needs fewer
    # labels, but it favours dense classes however many there are.
    equal_trust_labels: int = 15
    # The error of a log share read from one label per class, as measured on balanced data.
    log_share_noise: float = 0.4
    # Gaps this many times emptier than the estimated boundaries set the shares instead.
    decisive_gap: float = 100.0
    # Just below one, so that boundaries can move to sparse places before they freeze.
    temperature: float = 0.95
    # Log-odds per standard deviation of the scores at the start: soft, for the same reason.
    start_slope: float = 1.5
    # A given prior is held throughout. An estimated one is held for half of fewer sweeps, so that
    # the cover can then overrule it.
    sweeps_at_prior: int = 70
    sweeps_at_estimate: int = 30
    # Where links leak this much a step, sweeps alone would wash the classes out. The start then
    # counts in full in each sweep; below this, by the square of the leak.
    full_leak: float = 0.12

    # The mixture.
    # Classes whose regions hold less than this part of other classes lie on separate sheets, and
    # the cover's prior odds grow as the fourth power of the margin.
    sheet_conductance: float = 0.12
    # With this many points to each label, a cover on sheets is judged without folds.
    points_per_label: int = 100
    # The part of a smoothed row that comes from its neighbours.
    smoothing: float = 0.85
    # Later steps move the smoothed features too little to matter.
    smoothing_steps: int = 6
    # Wider features are projected on this many principal components, and Gaussians take half.
    components: int = 128
    # The unlabelled rows together weigh at most this many times the labels in the Gaussians' EM.
    unlabelled_weight: float = 3.0
    # They draw a wrong model away from the labels, so with them EM stops early.
    steps_with_unlabelled: int = 12
    # A prior is worth this many rows: on the members' weights, on a class's variances, and on a
    # point whose duplicates have labels.
    prior_rows: float = 2.0
    # The chance that a label is beyond any member. A member with less weight than this is dropped.
    negligible: float = 0.02
    # An annotator's confusions lean on the crowd's pattern by this many votes for each class.
    annotator_prior_votes: float = 5.0
    # A row's votes share its difficulty, so beside a model their likelihood is raised to this.
    vote_power: float = 0.65
    # Errors that a whole crowd shares show in no vote, so its posteriors are raised to this.
    crowd_power: float = 0.5
    # Standard errors by which the labels must contradict a class prior to overrule it.
    refuting_errors: float = 4.0
    # Times that the annotators and the model are fitted to each other. More gain little.
    vote_rounds: int = 4
    # Priors on this many times more rows than have a label would drown the labels, right or wrong.
    drowning_ratio: int = 4
    # Calibration before any label is held out: the centres of its log-normal priors.
    usual_power: float = 0.7
    usual_doubt: float = 0.15


TUNED = Settings()
