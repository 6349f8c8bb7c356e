# A whole job for Kubeflow's mpi-operator. Set the image, the data, the backup and the counts, and then:
#
#   kubectl create secret generic object-storage --from-env-file=aws.env
#   kubectl apply -f launch/mpijob.yaml
#
# As it stands it is elastic: it trains on 1 or 2 pods of 4 GPUs, whichever are there. For a fixed job, set
# --min-workers to --max-workers. The operator ignores a job that has ended. To go on from the backup:
#
#   kubectl replace --force -f launch/mpijob.yaml
apiVersion: kubeflow.org/v2beta1
kind: MPIJob
metadata:
  name: gan-dist  # without dots, since it becomes part of the host names
spec:
  slotsPerWorker: 4
  sshAuthMountPath: /home/gan/.ssh
  runPolicy:
    cleanPodPolicy: Running
    # Only for a lost launcher: `elastic` replaces lost workers itself. The operator cannot tell that from a mistyped
    # flag, and the workers hold their GPUs while it tries again.
    backoffLimit: 2
  mpiReplicaSpecs:
    Launcher:
      replicas: 1
      restartPolicy: OnFailure
      template:
        spec:
          terminationGracePeriodSeconds: 120
          securityContext: &account
            runAsNonRoot: true
            runAsUser: 1000
            runAsGroup: 1000
            fsGroup: 1000
          containers:
            - name: launcher
              image: &image gan-dist:cuda
              args:
                - gan-dist
                - elastic
                - --discover=node hosts
                - --launcher=mpirun --bind-to none
                - --slots=4
                - --min-workers=4
                - --max-workers=8
                - --retries=100
                - --wait-seconds=3600
                - --
                - --model=stylegan2
                - --preset=auto
                - --data=s3://my-bucket/photos
                - --backup=s3://my-bucket/runs/photos
                - --out=/work/runs/photos
                - --checkpoint-minutes=5
              resources:
                requests: &small {cpu: "1", memory: 1Gi}
                limits: *small
              securityContext: &unprivileged
                allowPrivilegeEscalation: false
                capabilities:
                  drop: [ALL]
    Worker:
      replicas: 2
      restartPolicy: OnFailure  # or a worker that has run out of memory stays dead
      template:
        spec:
          # For the step under way, the checkpoint and its upload.
          terminationGracePeriodSeconds: 120
          securityContext: *account
          containers:
            - name: worker
              image: *image
              args: [worker]
              # The ranks get this container's environment.
              env:
                - {name: GAN_DIST_CACHE, value: /work/runs/.cache}
              envFrom:
                - secretRef: {name: object-storage}
              # A pod that stays within its requests is evicted last, and one evicted worker fails the whole job.
              resources:
                requests: &share {cpu: "16", memory: 64Gi, ephemeral-storage: 100Gi, nvidia.com/gpu: 4}
                limits: *share
              securityContext: *unprivileged
              volumeMounts:
                - {name: runs, mountPath: /work/runs}
                - {name: shared-memory, mountPath: /dev/shm}
          volumes:
            - name: runs
              emptyDir: {}
            - name: shared-memory
              emptyDir: {medium: Memory, sizeLimit: 8Gi}
