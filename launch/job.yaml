# Gives each pod a name that the others can reach.
apiVersion: v1
kind: Service
metadata:
  name: @@name
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    cubit-job: @@name
---
apiVersion: batch/v1
kind: Job
metadata:
  name: @@name
spec:
  completionMode: Indexed
  completions: @@nodes
  parallelism: @@nodes
  backoffLimit: @@failures  # Counts pods, and one failure ends them all.
  podFailurePolicy:
    rules:
      - action: FailJob  # A mistake or a diverged run.
        onExitCodes: {operator: In, values: [2]}
      - action: Ignore  # Preempted or evicted.
        onPodConditions: [{type: DisruptionTarget, status: "True"}]
      - action: Ignore  # Saved and stopped along with such a pod.
        onExitCodes: {operator: In, values: [143]}
  template:
    metadata:
      labels:
        cubit-job: @@name
    spec:
      subdomain: @@name
      restartPolicy: Never
      terminationGracePeriodSeconds: @@grace
      serviceAccountName: @@account
      volumes: @@volumes
      containers:
        - name: train
          image: @@image
          command: @@command
          resources:
            limits: @@limits
          volumeMounts: @@mounts
          envFrom: @@secrets
          env:
            - {name: CUBIT_COORDINATOR, value: "@@name-0.@@name:8476"}
            - {name: CUBIT_PROCESSES, value: @@processes}
            - name: CUBIT_PROCESS_ID
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            - {name: CUBIT_CACHE, value: @@cache}
