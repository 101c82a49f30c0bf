# Example alert rules. List this file under `rule_files` in prometheus.yml, and adjust the
# thresholds. Each replica reports its own traffic, so the rules combine the replicas of a model.
groups:
  - name: knnserve
    rules:
      - alert: KnnserveFeatureDrift
        expr: max by (model, feature) (knnserve_drift_feature_detected) == 1
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "The feature {{ $labels.feature }} of {{ $labels.model }} has drifted."
          description: "GET /drift and the web page show how it has changed."

      - alert: KnnserveMultivariateDrift
        expr: |
          max by (model) (knnserve_drift_detected) == 1
          unless max by (model) (knnserve_drift_feature_detected) == 1
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "The samples of {{ $labels.model }} have drifted, though no single feature has."
          description: "See `relations` and `novelty` in GET /drift."

      # The sample count keeps a few mistyped requests from firing the alert.
      - alert: KnnserveSamplesRejected
        expr: |
          max by (model, feature) (
            knnserve_drift_feature_rejection_rate > 0.05
            and ignoring (feature) knnserve_drift_rejected_samples >= 20
          )
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: >-
            {{ $labels.model }} rejects {{ $value | humanizePercentage }} of its samples
            because of {{ $labels.feature }}.
          description: "Check the unit and format of this feature in the client."

      # The next two rules use the optimistic end of the interval, so a small window is quiet.
      - alert: KnnserveEstimatedAccuracyLow
        expr: |
          max by (model) (
            knnserve_reference_score{score="accuracy"}
            - knnserve_estimated_score_upper{score="accuracy"} > 0.03
            and ignoring (score) knnserve_estimate_reliable == 1
          )
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: "The estimated accuracy of {{ $labels.model }} has fallen by over 3 points."
          description: "The estimate uses no labels. Confirm it with `knnserve evaluate`."

      - alert: KnnserveEstimatedErrorHigh
        expr: |
          max by (model) (
            knnserve_estimated_score_lower{score="rmse"}
            / knnserve_reference_score{score="rmse"} > 1.2
            and ignoring (score) knnserve_estimate_reliable == 1
          )
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: "The estimated RMSE of {{ $labels.model }} has risen by over 20%."
          description: "The estimate uses no labels. Confirm it with `knnserve evaluate`."
