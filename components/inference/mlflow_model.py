"""The script of a registered model. MLflow stores and runs this file, so nothing is pickled.

A stored copy may run against a later faceage, so it imports one name, which must stay importable.
"""

from mlflow.models import set_model

from faceage.inference.pyfunc import FaceModel

set_model(FaceModel())
