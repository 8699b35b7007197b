# Two pods with four GPUs each. Set the image (any that has Keel installed), the claim and the flags, then:
#
#   kubectl apply -f deploy/kubernetes.yaml
apiVersion: v1
kind: Service
metadata:
  name: keel
spec:
  clusterIP: None  # Gives each pod a name: keel-0.keel is process 0.
  publishNotReadyAddresses: true
  selector:
    job-name: keel
---
apiVersion: batch/v1
kind: Job
metadata:
  name: keel
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 4
  podFailurePolicy:
    rules:
      - action: FailJob  # A refusal would only come again.
        onExitCodes: {operator: In, values: [2]}
      - action: Ignore  # Stopped early: new pods go on from the checkpoint.
        onExitCodes: {operator: In, values: [75]}
      - action: Ignore
        onPodConditions: [{type: DisruptionTarget}]
  template:
    spec:
      subdomain: keel
      restartPolicy: Never
      terminationGracePeriodSeconds: 120  # From SIGTERM, to save.
      containers:
        - name: train
          image: YOUR_IMAGE
          command: [python, -m, asr.train]
          args:
            - --config=configs/ds2.py:large
            - --platform=gpu
            - --train_manifest=/data/train.jsonl
            - --workdir=/data/runs/ds2
            - --cluster_timeout=1800  # The second pod may wait for a node.
          env:
            - {name: WORLD_SIZE, value: "2"}  # As `completions`.
            - {name: MASTER_ADDR, value: keel-0.keel}
            - {name: KEEL_CACHE, value: /data/cache}
          resources:
            limits: {nvidia.com/gpu: 4, memory: 64Gi}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: data
          persistentVolumeClaim: {claimName: YOUR_CLAIM}
        - name: shm  # NCCL needs more shared memory than a container's 64 MB.
          emptyDir: {medium: Memory, sizeLimit: 8Gi}
