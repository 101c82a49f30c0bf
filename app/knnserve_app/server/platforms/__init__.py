"""The container contracts of the managed platforms SageMaker and Vertex AI."""
