# Starts a Ray cluster, trains tutorials/digits.py on its two worker pods, and removes the cluster.
# Put the name of your image in both `image` fields, and run: kubectl apply -f rayjob.yaml
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: orcalike-digits
spec:
  # The head's disk goes with the cluster. To keep the model, add a URI: s3://BUCKET/digits.keras
  entrypoint: python /home/ray/digits.py
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 600
  rayClusterSpec:
    rayVersion: "2.61.0"
    # KubeRay makes a token, and gives it to every pod in a Secret that is named after the cluster.
    authOptions:
      mode: token
    headGroupSpec:
      rayStartParams:
        num-cpus: "0" # keeps training workers and Spark's executors off the head
      template:
        spec:
          containers:
            - name: ray-head
              image: REGISTRY/orcalike-digits
              resources:
                limits: {cpu: "2", memory: 6Gi}
              volumeMounts:
                - {name: shared-memory, mountPath: /dev/shm}
          volumes:
            - name: shared-memory # for Ray's object store
              emptyDir: {medium: Memory}
    workerGroupSpecs:
      - groupName: workers
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: ray-worker
                image: REGISTRY/orcalike-digits
                resources:
                  limits: {cpu: "4", memory: 8Gi}
                volumeMounts:
                  - {name: shared-memory, mountPath: /dev/shm}
            volumes:
              - name: shared-memory
                emptyDir: {medium: Memory}
