# Unit tests of the example alert rules, for `promtool test rules`.
rule_files:
  - ../../deploy/prometheus/alerts.yaml
tests:
  - name: feature and multivariate drift
    interval: 1m
    input_series:
      - {series: 'knnserve_drift_feature_detected{model="bad", feature="x", instance="a"}', values: 1x20}
      - {series: 'knnserve_drift_feature_detected{model="bad", feature="x", instance="b"}', values: 1x20}
      - {series: 'knnserve_drift_feature_detected{model="bad", feature="y", instance="a"}', values: 0x20}
      - {series: 'knnserve_drift_detected{model="bad", instance="a"}', values: 1x20}
      - {series: 'knnserve_drift_feature_detected{model="brief", feature="x"}', values: 1x5 0x15}
      - {series: 'knnserve_drift_feature_detected{model="related", feature="x"}', values: 0x20}
      - {series: 'knnserve_drift_detected{model="related"}', values: 1x20}
    alert_rule_test:
      - {alertname: KnnserveFeatureDrift, eval_time: 10m, exp_alerts: []}
      - alertname: KnnserveFeatureDrift
        eval_time: 20m
        exp_alerts:
          - exp_labels: {model: bad, feature: x, severity: warning}
            exp_annotations:
              summary: The feature x of bad has drifted.
              description: GET /drift and the web page show how it has changed.
      - alertname: KnnserveMultivariateDrift
        eval_time: 20m
        exp_alerts:
          - exp_labels: {model: related, severity: warning}
            exp_annotations:
              summary: The samples of related have drifted, though no single feature has.
              description: See `relations` and `novelty` in GET /drift.

  - name: rejected samples
    interval: 1m
    input_series:
      - {series: 'knnserve_drift_feature_rejection_rate{model="bad", feature="x"}', values: 0.8x10}
      - {series: 'knnserve_drift_feature_rejection_rate{model="bad", feature="y"}', values: 0.01x10}
      - {series: 'knnserve_drift_rejected_samples{model="bad"}', values: 400x10}
      - {series: 'knnserve_drift_feature_rejection_rate{model="idle", feature="x"}', values: 1x10}
      - {series: 'knnserve_drift_rejected_samples{model="idle"}', values: 2x10}
    alert_rule_test:
      - alertname: KnnserveSamplesRejected
        eval_time: 10m
        exp_alerts:
          - exp_labels: {model: bad, feature: x, severity: critical}
            exp_annotations:
              summary: bad rejects 80% of its samples because of x.
              description: Check the unit and format of this feature in the client.

  - name: estimated scores
    interval: 1m
    input_series:
      - {series: 'knnserve_reference_score{model="bad", score="accuracy"}', values: 0.9x40}
      - {series: 'knnserve_estimated_score_upper{model="bad", score="accuracy"}', values: 0.85x40}
      - {series: 'knnserve_reference_score{model="bad", score="rmse"}', values: 10x40}
      - {series: 'knnserve_estimated_score_lower{model="bad", score="rmse"}', values: 13x40}
      - {series: 'knnserve_estimate_reliable{model="bad"}', values: 1x40}
      - {series: 'knnserve_reference_score{model="good", score="accuracy"}', values: 0.9x40}
      - {series: 'knnserve_estimated_score_upper{model="good", score="accuracy"}', values: 0.89x40}
      - {series: 'knnserve_reference_score{model="good", score="rmse"}', values: 10x40}
      - {series: 'knnserve_estimated_score_lower{model="good", score="rmse"}', values: 11x40}
      - {series: 'knnserve_estimate_reliable{model="good"}', values: 1x40}
      - {series: 'knnserve_reference_score{model="unreliable", score="accuracy"}', values: 0.9x40}
      - {series: 'knnserve_estimated_score_upper{model="unreliable", score="accuracy"}', values: 0.5x40}
      - {series: 'knnserve_estimate_reliable{model="unreliable"}', values: 0x40}
    alert_rule_test:
      - alertname: KnnserveEstimatedAccuracyLow
        eval_time: 40m
        exp_alerts:
          - exp_labels: {model: bad, severity: warning}
            exp_annotations:
              summary: The estimated accuracy of bad has fallen by over 3 points.
              description: The estimate uses no labels. Confirm it with `knnserve evaluate`.
      - alertname: KnnserveEstimatedErrorHigh
        eval_time: 40m
        exp_alerts:
          - exp_labels: {model: bad, severity: warning}
            exp_annotations:
              summary: The estimated RMSE of bad has risen by over 20%.
              description: The estimate uses no labels. Confirm it with `knnserve evaluate`.
