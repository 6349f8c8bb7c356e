# A whole job for Kubeflow's mpi-operator. Set the image, the data, the backup and the counts, and then:
#
#   kubectl create secret generic object-storage --from-env-file=aws.env
#   kubectl apply -f launch/mpijob.yaml
#
# As it stands it is elastic: it trains on 1 or 2 pods of 4 GPUs, whichever are there. For a fixed job, set
# --min-workers to --max-workers. Apply it again after any end, and it goes on from the backup.
apiVersion: kubeflow.org/v2beta1
kind: MPIJob
metadata:
  name: gan-dist  # without dots, since it becomes part of the host names
spec:
  slotsPerWorker: 4
  sshAuthMountPath: /home/gan/.ssh
  runPolicy:
    cleanPodPolicy: Running
    backoffLimit: 100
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
                - --wait-seconds=3600
                - --
                - --model=stylegan2
                - --preset=auto
                - --data=s3://my-bucket/photos
                - --backup=s3://my-bucket/runs/photos
                - --out=/work/runs/photos
                - --checkpoint-minutes=5
              securityContext: &unprivileged
                allowPrivilegeEscalation: false
                capabilities:
                  drop: [ALL]
    Worker:
      replicas: 2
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
              resources:
                limits:
                  nvidia.com/gpu: 4
              securityContext: *unprivileged
              volumeMounts:
                - {name: runs, mountPath: /work/runs}
                - {name: shared-memory, mountPath: /dev/shm}
          volumes:
            - name: runs
              emptyDir: {}
            - name: shared-memory
              emptyDir: {medium: Memory, sizeLimit: 8Gi}
