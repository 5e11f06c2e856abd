# Two pods of Cosmos3-Nano, each on 4 GPUs, with one queue of jobs. It needs a Secret:
#   kubectl create secret generic mstar --from-literal=api-key="$(openssl rand -hex 32)" \
#     --from-literal=database-url=postgresql://USER:PASSWORD@HOST/NAME
apiVersion: apps/v1
kind: Deployment
metadata:
  name: mstar
spec:
  replicas: 2
  progressDeadlineSeconds: 3600 # a first start downloads the weights
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1} # a surge would wait for 4 spare GPUs
  selector:
    matchLabels: {app.kubernetes.io/name: mstar, app.kubernetes.io/instance: mstar}
  template:
    metadata:
      labels: {app.kubernetes.io/name: mstar, app.kubernetes.io/instance: mstar}
    spec:
      terminationGracePeriodSeconds: 960 # the pause below, drain_timeout_s of 900, and time to stop
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch # or each start would visit every kept video
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: mstar
          image: mstar:cuda # built with GUARDRAIL=cosmos_guardrail; replace it with where you pushed it
          # args and not command, which would replace the image's init.
          args: [serve, cosmos3_nano_tp2_sp2, --device, cuda, --host, 0.0.0.0, --port, "8000"]
          env:
            - name: MSTAR_API_KEY
              valueFrom: {secretKeyRef: {name: mstar, key: api-key}}
            - name: MSTAR_DATABASE_URL
              valueFrom: {secretKeyRef: {name: mstar, key: database-url}}
            - name: HF_TOKEN
              valueFrom: {secretKeyRef: {name: mstar, key: hf-token, optional: true}}
          ports:
            - {name: http, containerPort: 8000}
          # The port opens long before the model is warm, so a TCP probe would pass too early.
          startupProbe:
            httpGet: {path: /health/live, port: http}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe: # stays 200 while weights load and while the server recovers
            httpGet: {path: /health/live, port: http}
            periodSeconds: 10
            failureThreshold: 3
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            failureThreshold: 2
          lifecycle:
            preStop: # lets the Service drop the pod before it starts to refuse requests
              exec: {command: [sleep, "5"]}
          resources:
            requests: {cpu: "8", memory: 72Gi}
            limits: {nvidia.com/gpu: 4}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
            - {name: tmp, mountPath: /tmp}
            - {name: cache, mountPath: /cache}
            - {name: results, mountPath: /results} # the image's MSTAR_RESULTS_FOLDER
      volumes:
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 8Gi}}
        - {name: tmp, emptyDir: {}} # the workers' sockets, and snapshots on their way
        - {name: cache, emptyDir: {}} # a persistent claim saves each new pod the download
        - {name: results, persistentVolumeClaim: {claimName: mstar-results}}
---
apiVersion: v1
kind: Service
metadata:
  name: mstar
spec:
  selector: {app.kubernetes.io/name: mstar, app.kubernetes.io/instance: mstar}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: mstar
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: mstar, app.kubernetes.io/instance: mstar}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {mstar-client: "true"}
      ports: [{protocol: TCP, port: 8000}]
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: mstar-results
spec:
  accessModes: [ReadWriteMany] # every pod serves every job's files
  resources:
    requests: {storage: 20Gi} # results.max_bytes, and the snapshots of running jobs
