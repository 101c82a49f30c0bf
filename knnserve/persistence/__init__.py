"""The model file: its storage schema, and a reader for each format version.

Every stored key, array name and step name is spelled out in this package and mapped explicitly to
the in-memory classes. Renaming an in-memory field therefore changes neither a file nor a version.
"""

MODEL_FILE_SUFFIX = ".joblib"
