# kubectl apply -f kuberay.yaml
# It needs the KubeRay operator, a volume claim that holds a workspace, and an image with faceage and its
# `cluster` extra, which adds Ray's job server: pip install --constraint constraints.txt ".[cluster]"
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: acgan-cacd
spec:
  # A job runs on the head, with RAY_ADDRESS set. The default batch is fastest on one GPU.
  entrypoint: env --chdir /workspace faceage run cacd --set acgan.recipe=fast-gpu --set acgan.batch_size=128
  backoffLimit: 2 # A repeated run resumes.
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    headGroupSpec:
      rayStartParams: {disable-usage-stats: "true"}
      template:
        spec:
          containers:
            - name: head # Only it sees the workspace. It also trains the age estimator and evaluates, so it has a GPU.
              image: &image your-registry/faceage
              env: # Or the head still sends one report, to say that statistics are off.
                - {name: RAY_USAGE_STATS_REPORT_URL, value: "http://127.0.0.1:9"}
              resources: &resources
                limits: {cpu: "8", memory: 32Gi, nvidia.com/gpu: "1"}
              volumeMounts:
                - {name: workspace, mountPath: /workspace}
          volumes:
            - name: workspace
              persistentVolumeClaim: {claimName: faceage-workspace}
    workerGroupSpecs:
      - groupName: gpus
        replicas: 7
        minReplicas: 7
        maxReplicas: 7
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: *image
                resources: *resources
