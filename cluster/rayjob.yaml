# A sweep on Kubernetes, with GPU workers that scale from zero: kubectl create -f cluster/rayjob.yaml
# Edit the lines marked EDIT. docs/kubernetes.md explains this file. It has not been run on Kubernetes.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: texbias
spec:
  # EDIT. --max-gpus makes the sweep request GPUs while no worker exists. Keep it equal to maxReplicas.
  entrypoint: texbias run lr_wd --data=/shared/imagenet.pack --out=/shared/results --max-gpus=8
  runtimeEnvYAML: |
    env_vars:
      PYTHONPATH: /shared/code
  backoffLimit: 3  # each retry has a new cluster, and resumes the sweep
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 600
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      idleTimeoutSeconds: 300
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"  # the head runs only the driver
      template:
        spec:
          restartPolicy: Never
          securityContext: &security {runAsNonRoot: true, fsGroup: 1000, fsGroupChangePolicy: OnRootMismatch}
          containers:
            - name: ray-head
              image: &image YOUR-REGISTRY/texbias:latest  # EDIT
              env:
                - {name: XDG_CACHE_HOME, value: /shared/cache}  # the stimuli are downloaded once
              resources:
                requests: {cpu: "4", memory: 16Gi}
                limits: {cpu: "4", memory: 16Gi}
              volumeMounts:
                - &shared_mount {name: shared, mountPath: /shared}
          volumes:
            - &shared_volume
              name: shared
              persistentVolumeClaim: {claimName: texbias}  # EDIT: a ReadWriteMany claim
    workerGroupSpecs:
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            restartPolicy: Never
            securityContext: *security
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: ray-worker
                image: *image
                env:
                  - {name: TEXBIAS_NODE_CACHE, value: /cache}
                resources:
                  requests: {cpu: "4", memory: 48Gi, nvidia.com/gpu: 1}
                  limits: {cpu: "4", memory: 48Gi, nvidia.com/gpu: 1}
                volumeMounts:
                  - *shared_mount
                  - {name: cache, mountPath: /cache}
            volumes:
              - *shared_volume
              - {name: cache, emptyDir: {}}
