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
  # One failure ends every pod. Counted over the whole Job, those of 7 pods would mean a back-off of ten minutes.
  backoffLimitPerIndex: @@restarts
  maxFailedIndexes: 0
  podFailurePolicy:
    rules:
      - action: FailJob  # A mistake, a diverged run or damaged data.
        onExitCodes: {operator: In, values: @@final}
      - action: Ignore  # Preempted or evicted.
        onPodConditions: [{type: DisruptionTarget, status: "True"}]
      - action: Ignore  # Saved and stopped along with such a pod.
        onExitCodes: {operator: In, values: [@@stopped]}
  template:
    metadata:
      labels:
        cubit-job: @@name
    spec:
      subdomain: @@name
      restartPolicy: Never
      shareProcessNamespace: true  # As process 1, a worker would ignore SIGTERM while it waits for its peers.
      terminationGracePeriodSeconds: @@grace
      tolerations: @@tolerations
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
            - @@devices
            - {name: CUBIT_CACHE, value: @@cache}
