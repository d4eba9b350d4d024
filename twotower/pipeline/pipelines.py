"""The steps, and the pipelines made of them. Airflow imports this to draw them, so it is light."""

from enum import Enum


class Step(Enum):
    """What each step does. It is the function of its name, in the file of its name in `steps`."""

    validate = "Read the tables and check them with Great Expectations."
    materialize = "Write the user and item features that changed to Feast."
    train = "Train the towers on Ray Train."
    evaluate = "Score the model on held-out sessions, beside the champion and simple rules."
    register = "Register the release in MLflow as `challenger`."
    index = "Embed the catalogue and load the vectors into Milvus."
    gate = "Decide whether the challenger may go live."
    promote = "Move the alias `champion`, if the gate said so."
    reindex = "Embed today's catalogue with the champion's item tower, and switch to it."
    publish = "Publish the champion's user and item vectors as Feast features."
    tidy = "Write a retrain's report, and prune old indexes and working files."


PIPELINES: dict[str, tuple[Step, ...]] = {
    "features": (Step.validate, Step.materialize, Step.tidy),
    "retrain": tuple(step for step in Step if step is not Step.reindex),
    "refresh": (Step.validate, Step.materialize, Step.reindex, Step.publish, Step.tidy),
    "publish": (Step.publish,),
}
