"""The plan of a job from its keyword options, as `concap plan` makes it."""

from concap_scale.runs.within import plan_run, planned_folder
from concap_scale.submit import planned_node


def plan(out=None, **options):
    return plan_run(planned_folder(out), options, planned_node(options))
